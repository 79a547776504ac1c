from cenra_utils.sweep.command import run

run()
