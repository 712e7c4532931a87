"""From images, video and sound to the rows that stand for them in a prompt. Pillow and PyAV are imported on use."""
