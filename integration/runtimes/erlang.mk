# What the tests, the fixtures and the survey of Erlang need.

rig: $(RIG)/otp-27/.done
test-all: $(patsubst %,$(RIG)/%/.done,$(addprefix otp-,24 25 26 28 29 bookworm trixie) elixir)
survey: $(RIG)/otp-bookworm/.done
fixture: $(patsubst %,$(RIG)/%/.done,$(filter otp-% elixir,$(NAME)))
all-guests: $(patsubst %,$(RIG)/%/.done,otp-25 otp-27 arm64-otp-bookworm arm64-otp-trixie)

$(RIG)/otp-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) erlang=$*
	touch $@

$(RIG)/elixir/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) elixir=1.19 erlang=28
	touch $@

# OTP 25, stripped, with RabbitMQ and a client for it.
$(RIG)/otp-bookworm/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian bookworm $(@D) rabbitmq-server python3-amqp python3-vine $(addprefix erlang-,base asn1 crypto \
		eldap inets mnesia os-mon parsetools public-key runtime-tools ssl syntax-tools tools xmerl)
	sed -i 's|ROOTDIR=/usr|ROOTDIR=$(@D)/usr|' $(@D)/usr/lib/erlang/bin/erl
	ln -s usr/lib/erlang/bin $(@D)
	touch $@

# OTP 27, stripped. It is the root of a container, and is laid over that of a guest.
$(RIG)/otp-trixie/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian trixie $(@D) erlang-base libc6 libcap2 libgcc-s1 libstdc++6 libsystemd0 libtinfo6 zlib1g
	rm -r $(@D)/usr/share $(@D)/usr/lib/*/gconv
	touch $@

# OTP 25 and 27, stripped. Each is laid over the root of an arm64 guest.
$(RIG)/arm64-otp-%/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian --arch arm64 $* $(@D) erlang-base
	scripts/unpack-debian --arch arm64 trixie $(@D) libcap2 libstdc++6 libsystemd0 libtinfo6
	rm -r $(@D)/usr/share
	touch $@
