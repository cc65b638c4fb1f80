# OpenSSL
# executables: openssl
for cipher in aes-256-gcm chacha20-poly1305 sha256; do openssl speed -seconds 1 -bytes 16384 -evp $cipher; done
openssl speed -seconds 1 ecdsap256
