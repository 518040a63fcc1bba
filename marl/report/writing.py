from marl.report.page import report_on as report_on
