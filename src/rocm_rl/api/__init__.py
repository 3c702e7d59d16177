"""The Python interface.

A job runs in a child process, which owns Ray, the signals and the environment. The reward function stays in the
caller's process, with all that it refers to, and the child sends it the samples.
"""
