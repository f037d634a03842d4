from rl_trainer.cli import main

main()
