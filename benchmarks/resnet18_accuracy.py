"""ResNet-18's accuracy under each preset for CNNs."""

from _pictures import main

if __name__ == "__main__":
    main("timm/resnet18.a1_in1k", ["w8a8", "w8a8-accurate", "w4a8"], batch_size=25)
