from jqnn.cli import main

main()
