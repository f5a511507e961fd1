# YOLOv8n with each C2f's bottlenecks replaced. Rows are inputs, repeats, block and arguments.
nc: 80
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, C2fFasterEMA, [32, 1]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, C2fFasterEMA, [64, 2]] # 4: stride 8
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 1, C2fFasterEMA, [128, 2]] # 6: stride 16
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 1, C2fFasterEMA, [256, 1]]
  - [-1, 1, SPPF, [256, 5]] # 9: stride 32
head:
  - [-1, 1, nn.Upsample, [null, 2, nearest]]
  - [[-1, 6], 1, Concat, [1]]
  - [-1, 1, C2fFasterEMA, [128, 1]] # 12
  - [-1, 1, nn.Upsample, [null, 2, nearest]]
  - [[-1, 4], 1, Concat, [1]]
  - [-1, 1, C2fFasterEMA, [64, 1]] # 15
  - [-1, 1, Conv, [64, 3, 2]]
  - [[-1, 12], 1, Concat, [1]]
  - [-1, 1, C2fFasterEMA, [128, 1]] # 18
  - [-1, 1, Conv, [128, 3, 2]]
  - [[-1, 9], 1, Concat, [1]]
  - [-1, 1, C2fFasterEMA, [256, 1]] # 21
  - [[15, 18, 21], 1, Detect, [nc]]
