dense: {epochs: 100, patience: 15}
sparse: {epochs: 500, learning_rate: 0.02}
finetune: {epochs: 30, learning_rate: 0.01}
search:
  sp: [2..30]
  sr: [0, 0.0001..0.003]
  method: [reconstruction]
  drop: [none, P2]
