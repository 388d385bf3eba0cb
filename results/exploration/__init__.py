"""Is the tie to the state caution, which slows an agent that must explore?"""
