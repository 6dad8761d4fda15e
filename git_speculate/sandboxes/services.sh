# Restarts one service whenever it exits, and reports its state. The caller sets:
#
#   service  its command
#   state    the path prefix of its state files
#   log      the file for its output
#   tag      a soft limit on the resident set, in KiB, that no other process has
#
# Linux ignores that limit, but descendants inherit it. So it identifies a daemon that
# has left its parent and its session and overwritten its environment, as Redis does.

# list_processes STATES: print the /proc/PID/stat paths of its processes in one of STATES
list_processes () {
	grep -ls ") [$1] .* $((tag * 1024)) " /proc/[0-9]*/stat
}

is_alive () {
	test -n "$(list_processes RSDTt)"
}

is_busy () {
	test -n "$(list_processes RD)"
}

is_listening () {
	inodes=$(
		for file in $(list_processes RSD)
		do
			ls -l "${file%stat}fd"
		done 2>/dev/null | sed -n 's/.* socket:\[\([0-9]*\)\]$/\1/p'
	)
	for inode in $inodes
	do
		grep -qsE " 0A .* $inode " /proc/net/tcp /proc/net/tcp6 && return
		grep -qsE " 00010000 .* $inode( |\$)" /proc/net/unix && return
	done
	return 1
}

supervise_service () {
	echo $$ >"$state.pid"
	start_count=0
	while :
	do
		start_count=$((start_count + 1))
		(ulimit -S -m "$tag"; exec /bin/sh -c "$service" sh) >>"$log" 2>&1
		status=$?
		if test $status = 0
		then
			# It may have forked a daemon.
			while is_alive
			do
				sleep 0.5
			done
		else
			echo $status >>"$state.failures"
		fi
		# Its remaining processes could hold its port or its files.
		for file in $(list_processes RSDTt)
		do
			file=${file#/proc/}
			kill -9 "${file%/stat}"
		done
		echo "[the service ended with status $status, and starts again]" >>"$log"
		if test $start_count -lt 5
		then
			sleep 0.1
		else
			sleep 1
		fi
	done
}

is_supervised () {
	read -r pid <"$state.pid" && kill -0 "$pid"
}

# Print one line for each sample: the failure count, then "listening" and "busy" if they apply.
print_samples () {
	while :
	do
		failures=0
		test -e "$state.failures" && failures=$(grep -c . "$state.failures")
		flags=
		is_listening && flags=listening
		is_busy && flags="$flags busy"
		echo "$failures $flags"
		sleep 0.02
	done
}
