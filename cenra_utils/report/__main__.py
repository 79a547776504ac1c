from cenra_utils.report.command import run

run()
