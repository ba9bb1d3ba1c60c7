"""How many workers a load needs: a profile of one worker, and a simulation of many."""
