# An ASP.NET Core service
# executables: dotnet
DOTNET_EnableDiagnostics=0 "$RIG/dotnet-10/lib/dotnet/dotnet" "$RIG/csharp-10/service.dll" --urls "http://127.0.0.1:$PORT" &
load "http://127.0.0.1:$PORT/orders/7"
