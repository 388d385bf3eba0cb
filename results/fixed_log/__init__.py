"""Does the tie to the state help an agent that learns from a fixed log?"""
