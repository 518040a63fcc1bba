from marl.report.markup import Cell as Cell
from marl.report.markup import write_csv as write_csv
