# What the tests, the fixtures and the survey of PHP need.

CONDA_PHPS := $(patsubst %,$(RIG)/php-%/.done,7.4 8.0 8.1 8.5)

rig: $(RIG)/php-8.2/.done
test-all: $(CONDA_PHPS) $(patsubst %,$(RIG)/%/.done,php-8.4 php-apache mediawiki survey-debian)
all-guests: $(RIG)/amd64-php/.done $(RIG)/arm64-php/.done
survey: $(RIG)/mediawiki/.done
fixture: $(patsubst %,$(RIG)/%/.done,$(filter php-%,$(patsubst %-fiber,%,$(NAME:%-jit=%))))

$(CONDA_PHPS): $(RIG)/php-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) php=$*
	touch $@

# conda-forge has neither. Debian 13's needs that release's libraries.
PHP_8.4 := php8.4-cli php8.4-opcache libc6 libargon2-1 libedit2 libbsd0 libmd0 libtinfo6 liblzma5 libpcre2-8-0 libsodium23 \
	libssl3t64 libxml2 libzstd1 zlib1g
$(RIG)/php-8.2/.done: PACKAGES := bookworm $(RIG)/php-8.2 php8.2-{cli,fpm,opcache} libargon2-1 libsodium23 libapparmor1 \
	libfcgi-bin libfcgi0ldbl
$(RIG)/php-8.4/.done: PACKAGES := trixie $(RIG)/php-8.4 $(PHP_8.4)
$(RIG)/php-8.2/.done $(RIG)/php-8.4/.done: $(WORKLOADS)/php/debian.sh | test-tools
	rm -rf $(@D)
	scripts/unpack-debian $(PACKAGES)
	install -D $< $(@D)/bin/php
	install -D $< $(@D)/bin/php-fpm
	touch $@

$(RIG)/php-apache/.done: | test-tools
	scripts/unpack-debian bookworm $(@D) apache2-bin libapache2-mod-php8.2 libapr1 libaprutil1 libargon2-1 libsodium23
	touch $@

$(RIG)/mediawiki/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian bookworm $(@D) mediawiki mediawiki-classes php8.2-{common,intl,mbstring,sqlite3,xml} libonig5 libicu72
	touch $@

# Each is laid over the root of a guest.
$(RIG)/amd64-php/.done $(RIG)/arm64-php/.done: $(RIG)/%-php/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian --arch $* trixie $(@D) $(filter-out libc6,$(PHP_8.4)) tzdata
	touch $@
