from vlmc.cli import main

main()
