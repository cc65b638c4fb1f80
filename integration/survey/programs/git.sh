# git
# executables: git
write_orders 100000
git() { command git -c user.name=test -c user.email=test@example.invalid "$@"; }
git init -q repository
cd repository || exit
for round in {1..12}; do
	sed "s/costs $round/is free/" ../orders.txt | split -l 5000
	git add .
	git commit -qm "$round"
done
git log -p --stat >/dev/null
git gc -q --aggressive
