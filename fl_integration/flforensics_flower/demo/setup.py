CLIENTS, ROUNDS = 10, 12
LABEL_FLIPPER, BACKDOOR = 3, 8
PROGRESS = "flf-progress"  # starts each line that the training process writes for the display
