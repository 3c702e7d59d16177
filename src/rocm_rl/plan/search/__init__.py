"""Choose the parts of a job's layout that its flags leave open. Start at `choice.py`.

space.py lists the layouts, rating.py judges one, and ranking.py finds the best without judging all.
resumed.py reads the layout of a checkpoint, and advice.py says what a job needs if none fits.
"""
