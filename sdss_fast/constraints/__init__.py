"""Policy learning under constraints on mean costs, by Lagrangian relaxation.

The constrained regime maximises the value of R - sum_j lambda_j C_j, for the reward R, the costs
C_j, and the smallest Lagrange multipliers lambda_j at which all constraints hold.

Shapes: n records, K treatments, J constraints. A `stage_index` counts from 0.
"""
