"""Value functions and policy evaluation for long tables, under the Markov assumption.

Each row is a transition, and its state is assumed to summarise the history. One model is fitted on
all transitions, so the cost is proportional to the row count rather than to episodes x stages.
Here n is the number of transitions, and a TD error is r + gamma V(S') - V(S).
"""
