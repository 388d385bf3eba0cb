# A κ ablation with its shuffled control, as a W&B sweep:  wandb sweep wandb_sweep.yaml, then wandb agent SWEEP_ID
program: states_sql_atari.py
method: grid
metric: { name: score, goal: maximize }
parameters:
  env_id: { values: [BreakoutNoFrameskip-v4, BoxingNoFrameskip-v4] }
  kappa: { values: [0.001, 0.01, 0.1, 1.0] }
  shuffle_beta: { values: [false, true] }
  seed: { values: [1, 2, 3] }
  track: { value: true }
# The scripts refuse --track=True. This form passes a true flag alone and leaves a false one out, so it can vary only
# the flags that are off by default.
command: ["${env}", "${interpreter}", "${program}", "${args_no_boolean_flags}"]
