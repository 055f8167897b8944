from mcpledger.cli.app import main

main()
