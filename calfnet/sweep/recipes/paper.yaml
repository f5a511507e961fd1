# "Research on Calf Behavior Recognition Based on Improved Lightweight YOLOv8 in Farming
# Scenarios" (Animals, 2025), with none of calfnet's additions.
imgsz: 640
dense:
  {epochs: 300, optimizer: sgd, learning_rate: 0.01, momentum: 0.937, accumulate: 4, balance: false}
sparse:
  epochs: 500
  optimizer: sgd
  learning_rate: 0.01
  momentum: 0.937
  accumulate: 4
  balance: false
  rescale_penalty: false
finetune:
  epochs: 250
  optimizer: sgd
  learning_rate: 0.01
  momentum: 0.937
  accumulate: 4
  balance: false
  ease: false
search:
  sp: [2.5, 3.0]
  sr: [0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05]
  method: [lamp, magnitude, slim, random, depgraph]
  trials: 60
  scope: layer
  scope_of: {lamp: global, slim: global}
  round: 1
  min_width: 1
  refit: false
  screen: false
  early_stopping: false
best: {objective: gflops}
compare:
  models: [ssd, yolov5n, yolov8n, yolo11n, yolo12n, yolov8n-faster-ema, yolov8n-p2]
  methods: [lamp, magnitude, slim, random, depgraph]
  sp: [2.5, 3.0]
  chart_sr: [0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05]
  sr: 0.0005 # as in its Table 5; its text says 0.01
