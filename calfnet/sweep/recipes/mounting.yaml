# The lightweight cow mounting detector (Scientific Reports, 2023), reconstructed. The paper gives
# no amounts for label smoothing, rotation and flips, so those are ours. It prunes nothing: the
# search is calfnet's default, shortened.
model: mounting
imgsz: 640
dense:
  epochs: 200
  batch: 40
  optimizer: sgd
  learning_rate: 0.01
  momentum: 0.937
  schedule: cosine
  label_smoothing: 0.1
  balance: false
  augmentation: &augmentation {degrees: 10, flip_vertical: 0.5}
sparse: {epochs: 40, learning_rate: 0.02, label_smoothing: 0.1, augmentation: *augmentation}
finetune: {epochs: 40, learning_rate: 0.01, label_smoothing: 0.1, augmentation: *augmentation}
search:
  sp: [1.5, 2, 3, 4, 6]
  sr: [0, 0.0005]
  method: [reconstruction]
  trials: 8
compare:
  models:
    [mounting-baseline, mounting-backbone, mounting-eca, mounting, faster-rcnn, yolov3, yolov5m, yolov8s]
