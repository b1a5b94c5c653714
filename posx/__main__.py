from posx.cli import main

main()
