from rl_trainer.commands.cli import main

main()
