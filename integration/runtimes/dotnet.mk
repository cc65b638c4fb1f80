# What the tests, the fixtures and the survey of .NET need.

CSHARP := $(WORKLOADS)/dotnet
SHOP_SOURCES := $(patsubst %,$(CSHARP)/%.cs,Edges Oracle Program Reuse Scenes)

rig: $(RIG)/csharp-10/.done
test-all fixture: $(patsubst %,$(RIG)/csharp-%/.done,8 9 10)
test-all: $(RIG)/dotnet-extras/.done
test-all survey: $(RIG)/powershell/.done

# The newest also has the compiler for all.
$(RIG)/dotnet-10/.done: COMPILER := dotnet-sdk=10
$(patsubst %,$(RIG)/dotnet-%/.done,8 9 10): $(RIG)/dotnet-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) dotnet-runtime=$* dotnet-aspnetcore=$* $(COMPILER)
	touch $@

$(RIG)/powershell/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) powershell=7.6
	touch $@

$(RIG)/csharp-%/.done: CSC = scripts/compile-csharp $(RIG)/dotnet-10/lib/dotnet $(RIG)/dotnet-$*/lib/dotnet
$(RIG)/csharp-%/.done: PATHS = -pathmap:$(abspath $(CSHARP))=/opt/app,$(@D)=/opt/app
$(RIG)/csharp-%/.done: $(wildcard $(CSHARP)/*) $(RIG)/dotnet-%/.done $(RIG)/dotnet-10/.done
	$(CSC) $(@D)/library.dll $(PATHS) -debug:embedded -target:library $(CSHARP)/Library.cs
	$(CSC) $(@D)/shop.dll $(PATHS) -debug:portable -reference:$(@D)/library.dll $(SHOP_SOURCES)
	$(CSC) $(@D)/embedded.dll $(PATHS) -debug:embedded -reference:$(@D)/library.dll $(SHOP_SOURCES)
	FRAMEWORK=Microsoft.AspNetCore.App $(CSC) $(@D)/service.dll $(PATHS) -debug:portable $(CSHARP)/Service.cs
	gcc -O2 -fomit-frame-pointer -Wall -Werror -shared -fPIC -o $(@D)/librelay.so $(CSHARP)/relay.c
	touch $@

# These need parts of the SDK: a ReadyToRun library that has a PDB, and the host for a program in one file.
$(RIG)/dotnet-extras/.done: SDK := $(RIG)/dotnet-10/lib/dotnet
$(RIG)/dotnet-extras/.done: CSC = scripts/compile-csharp $(SDK) $(SDK)
$(RIG)/dotnet-extras/.done: $(RIG)/csharp-10/.done
	mkdir -p $(@D)
	cp $(SDK)/sdk/*/{FSharp/FSharp.Core,Microsoft.NET.HostModel}.dll $(<D)/librelay.so $(@D)
	$(CSC) $(@D)/precompiled.dll -debug:portable -reference:$(@D)/FSharp.Core.dll $(CSHARP)/{Precompiled,Oracle}.cs
	$(CSC) $(@D)/bundle.dll -reference:$(@D)/Microsoft.NET.HostModel.dll $(CSHARP)/Bundle.cs
	DOTNET_EnableDiagnostics=0 $(SDK)/dotnet $(@D)/bundle.dll $(SDK)/packs/*.Host.*/*/runtimes/*/native/singlefilehost \
		$(SDK)/shared/Microsoft.NETCore.App/* $(<D) $(@D)
	touch $@
