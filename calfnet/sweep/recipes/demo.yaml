# Minutes on two cores. Without --data it runs on the synthetic pen.
data: synthetic:pen
imgsz: 224
dense: {epochs: 20}
sparse: {epochs: 5, learning_rate: 0.01}
finetune: {epochs: 6, learning_rate: 0.01}
search:
  sp: [2.5, 4, 6.5]
  sr: [0, 0.0005]
  method: [lamp]
  trials: 4
