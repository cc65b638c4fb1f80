# ExifTool, in Perl
# executables: perl
exiftool() { perl -I"$RIG/exiftool/usr/share/perl5" "$RIG/exiftool/usr/bin/exiftool" -q "$@"; }
mkdir photos
# The least that passes for a JPEG: a frame of one pixel, and the start of its scan.
printf '\xff\xd8\xff\xc0\0\x0b\x08\0\x01\0\x01\x01\x01\x11\0\xff\xda\0\x08\x01\x01\0\0\x3f\0\0\xff\xd9' >blank.jpg
for number in {1..300}; do cp blank.jpg "photos/$number.jpg"; done
exiftool -overwrite_original -Artist=Shop -Make=Shop -Model=One -ISO=200 -FNumber=2.8 -ExposureTime=1/250 -AllDates=now \
	-GPSLatitude=52.5 -GPSLongitude=13.4 -IPTC:Keywords={cart,price,order} -XMP:Subject={cart,price,order} -XMP:Rating=4 photos
exiftool -json -groupNames photos >/dev/null
# Scripts often start it once for each file.
for number in {1..10}; do exiftool "photos/$number.jpg" >/dev/null; done
