"""MobileNetV2's accuracy with 8-bit and with 4-bit weights."""

from _pictures import main

if __name__ == "__main__":
    main("timm/mobilenetv2_100.ra_in1k", ["w8a8", "w4a8"], batch_size=25)
