"""The probe: the code that runs inside a rank, hooks the script and reports to the agent.

It runs in the job's interpreter, so it uses Python 3.7 syntax and only the standard library.
"""
