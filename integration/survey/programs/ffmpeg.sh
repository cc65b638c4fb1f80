# ffmpeg, with x264
# executables: ffmpeg
"$CONDA/bin/ffmpeg" -v error -f lavfi -i testsrc2=size=1280x720:duration=4 -c:v libx264 -preset fast film.mp4
"$CONDA/bin/ffmpeg" -v error -i film.mp4 -vf scale=640:360 -c:v mjpeg -f null -
