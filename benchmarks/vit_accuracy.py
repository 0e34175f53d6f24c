"""ViT-B/16's accuracy at 8 bits."""

from _pictures import main

if __name__ == "__main__":
    main("google/vit-base-patch16-224", ["w8a8-dynamic", "w8", "w8a8"], batch_size=5)
