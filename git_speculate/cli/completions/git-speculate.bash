# Git's own completion calls _git_speculate after `git speculate`.
_git_speculate () {
	local first=0 kind value
	while [[ $first -lt $COMP_CWORD && ${COMP_WORDS[first]} != *speculate ]]
	do
		first=$((first + 1))
	done
	[[ $first -lt $COMP_CWORD ]] || first=1 # an alias
	COMPREPLY=()
	while IFS=, read -r kind value
	do
		# For a file, an empty reply makes bash offer its own.
		[[ $kind = plain ]] && COMPREPLY+=("$value ")
	done < <(COMP_WORDS="${COMP_WORDS[*]:first}" COMP_CWORD=$((COMP_CWORD - first)) \
		_GIT_SPECULATE_COMPLETE=bash_complete git-speculate 2>/dev/null)
}
complete -o default -o nospace -F _git_speculate git-speculate
