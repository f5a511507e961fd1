dense: {epochs: 100}
sparse: {epochs: 40, learning_rate: 0.02}
finetune: {epochs: 40, learning_rate: 0.01}
search:
  sp: [2, 2.5, 3, 4, 5, 6.5, 8, 10, 13]
  sr: [0, 0.0005, 0.001]
  method: [reconstruction, lamp]
  trials: 16
