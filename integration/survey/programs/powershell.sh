# PowerShell
# executables: pwsh
export POWERSHELL_TELEMETRY_OPTOUT=1 POWERSHELL_UPDATECHECK=Off DOTNET_EnableDiagnostics=0 DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1
write_orders 20000
# shellcheck disable=SC2016
"$RIG/powershell/powershell/pwsh" -NoProfile -NonInteractive -Command '
Get-Content orders.txt | ForEach-Object { $words = $_ -split " "; [pscustomobject]@{ Customer = $words[4]; Cost = [int]$words[6] } } |
	Where-Object Cost -gt 100 | Group-Object Cost | Sort-Object Count | ConvertTo-Json -Depth 3 >orders.json'
