dense: {epochs: 100}
sparse: {epochs: 500, learning_rate: 0.02}
finetune: {epochs: 30, learning_rate: 0.01}
search:
  sr: [0, 0.0005, 0.001]
  method: [reconstruction]
  drop: [none, P2]
  trials: 8
