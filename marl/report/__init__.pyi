from .lineages import plot_lives as plot_lives
from .page import write_report as write_report
