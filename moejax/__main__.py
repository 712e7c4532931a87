from moejax.cli import main

main()
