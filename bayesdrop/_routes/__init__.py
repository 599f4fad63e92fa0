"""What does one kind of model supply to the test stage?"""
