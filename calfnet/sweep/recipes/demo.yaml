# Minutes on two cores. Without --data it runs on the synthetic pen.
data: synthetic:pen
imgsz: 224
dense: {epochs: 22}
sparse: {epochs: 6, learning_rate: 0.02}
finetune: {epochs: 6, learning_rate: 0.01}
search:
  sp: [2.5, 4, 6.5]
  sr: [0, 0.0005, 0.001]
  method: [reconstruction]
  trials: 4
