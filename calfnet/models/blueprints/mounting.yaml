# A reconstruction of the mounting detector. The backbone's widths and depths are ours, chosen to
# match the paper's file sizes; the neck has YOLOv5s's widths.
nc: 1
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, FusedMBConv, [24, 2, 2]] # outputs, stride, expansion
  - [-1, 1, FusedMBConv, [24, 1, 2]]
  - [-1, 1, FusedMBConv, [40, 2, 2]]
  - [-1, 1, FusedMBConv, [40, 1, 2]] # 4: stride 8
  - [-1, 1, MBConv, [64, 2, 4]]
  - [-1, 1, MBConv, [64, 1, 3]] # 6: stride 16
  - [-1, 1, MBConv, [96, 2, 4]]
  - [-1, 1, MBConv, [96, 1, 2]]
  - [-1, 1, SPPF, [96, 5]] # 9: stride 32
head:
  - [-1, 1, Conv, [256, 1, 1]] # 10
  - [-1, 1, nn.Upsample, [null, 2, nearest]]
  - [[-1, 6], 1, Concat, [1]]
  - [-1, 1, C3ECAGhost, [256]]
  - [-1, 1, Conv, [128, 1, 1]] # 14
  - [-1, 1, nn.Upsample, [null, 2, nearest]]
  - [[-1, 4], 1, Concat, [1]]
  - [-1, 1, C3ECAGhost, [128]] # 17
  - [-1, 1, Conv, [128, 3, 2]]
  - [[-1, 14], 1, Concat, [1]]
  - [-1, 1, C3ECAGhost, [256]] # 20
  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, 10], 1, Concat, [1]]
  - [-1, 1, C3ECAGhost, [512]] # 23
  - [[17, 20, 23], 1, LightDetect, [nc]]
