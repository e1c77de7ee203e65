from kerasrecipes.cli import main

main(prog_name="kerasrecipes")
