"""Serves a vector's steps and resets.

server.py    serves one request: reads the actions, has them stepped, checks the results and deals with exceptions
stepper.py   steps environments and applies the autoreset mode; a replay uses it too
episodes.py  does what goes with the end and the start of an episode: counting, recording and recycling
takeover.py  runs once in a successor, to show the learner how its predecessor's episodes ended
"""
