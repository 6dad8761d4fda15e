# Process 1 of a container. The coordinator writes this script, and then one `run`
# call for each command, to the shell's standard input, so no `podman exec` is needed.
# When the coordinator dies, that input ends and the container exits.

# `kill -1` is safe only in a process namespace of our own.
test $$ = 1 || exit 125

# A command that could access this process could also forge its responses.
if (: </proc/1/environ) 2>/dev/null
then
	echo "its commands could tamper with their supervisor; the image needs \`cp\`" \
		"and this machine's architecture, and fs.suid_dumpable must not be 1" >&2
	exit 125
fi

exec 3<&0
has_services=

# Services outlive a command, so the two must be distinguishable. Commands get a
# lower hard limit on their resident set. Linux ignores that limit, but every
# descendant inherits it, and none can raise it.
command_limit=$(ulimit -H -m)
case $command_limit in
unlimited) command_limit=$((1 << 40)) ;;
*) command_limit=$((command_limit - 1)) ;;
esac

count_oom_kills () {
	oom_kills=0
	for file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control
	do
		test -r $file || continue
		while read -r name value
		do
			test "$name" != oom_kill || oom_kills=$value
		done <$file
	done
}

# belongs_to_command /proc/PID
belongs_to_command () {
	while read -r _ resource _ _ hard_limit _
	do
		if test "$resource" = resident
		then
			test "$hard_limit" -le $((command_limit * 1024))
			return
		fi
	done <"$1/limits"
	return 1
}

# Kill the remaining processes of a command. Fail if there are none.
kill_command_processes () {
	if test -z "$has_services"
	then
		kill -9 -1
		return
	fi
	has_killed=
	# Stop all processes, so that none can fork during the scan.
	kill -STOP -1
	for process in /proc/[0-9]*
	do
		belongs_to_command "$process" && kill -9 "${process#/proc/}" && has_killed=yes
	done
	kill -CONT -1
	test -n "$has_killed"
}

# wait_for_stop LEASE
#
# Return at an empty line of input, or at its end. If LEASE is not empty, pause
# all other processes whenever no ":" line arrives for LEASE seconds.
wait_for_stop () {
	if test -z "$1"
	then
		read -r _ <&3
		return
	fi
	read -r waiter _ </proc/self/stat
	while :
	do
		{ sleep "$1" && trap '' USR1 && kill -STOP -1 && kill -CONT "$waiter"; } &
		read -r line <&3 && test -n "$line" || return
		kill -USR1 $!
		wait $! && kill -CONT -1
	done
}

# run MARKER INPUT EXPORTS COMMAND LEASE
#
# Print "MARKER STATUS" if COMMAND exits by itself, and then "MARKER end" on both
# streams. An empty line on our input stops it. COMMAND cannot read MARKER.
# Nothing here writes a file, so a full disk cannot change what runs.
run () {
	count_oom_kills
	oom_kills_before=$oom_kills
	{
		# In the foreground, since a background job would ignore INT and QUIT permanently.
		(
			ulimit -m $command_limit
			read -r this_shell _ </proc/self/stat
			{ trap '' HUP TERM; wait_for_stop "$5"; kill -9 "$this_shell"; } &
			trap : HUP INT QUIT TERM # outlive a `kill 0`
			printf %s "$2" | {
				trap : HUP INT QUIT TERM
				(
					# Reopened, so that a command which makes them non-blocking
					# does not do so for the next one.
					command exec >>/proc/self/fd/1
					command exec 4>>/proc/self/fd/4
					eval "$3" && exec /bin/sh -c "$4" sh 2>&4 3<&- 4>&-
				)
				status=$?
				count_oom_kills
				test $oom_kills = $oom_kills_before || status=137
				echo "$1 $status"
				# Or it would wait for `printf`, whose pipe a child may hold open.
				kill -9 "$this_shell"
			}
		)
		while kill_command_processes
		do
			: & wait $! # which also reaps zombies
		done
	} 4>&2 2>/dev/null # the shell's own "Killed" is not the command's output
	echo "$1 end"
	echo "$1 end" >&2
}

# spawn EXPORTS SCRIPT
#
# Start SCRIPT, which no `run` waits for or kills.
spawn () {
	has_services=yes
	# In a session of its own, it is safe from a command's `kill 0`.
	setsid=$(command -v setsid)
	(eval "$1" && exec $setsid /bin/sh -c "$2") </dev/null >/dev/null 2>&1 3<&- &
}

# Make the next `run` kill the spawned processes too.
disown_services () {
	has_services=
}

echo ready
