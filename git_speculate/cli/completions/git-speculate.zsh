# zsh's completion for git calls _git-speculate; the one that ships with git calls _git_speculate.
_git-speculate () {
	emulate -L zsh
	local first=${words[(i)*speculate]}
	local -a replies
	replies=(${(f)"$(COMP_WORDS="${words[first,-1]}" COMP_CWORD=$((CURRENT - first)) \
		_GIT_SPECULATE_COMPLETE=bash_complete git-speculate 2>/dev/null)"})
	compadd -- ${${(M)replies:#plain,*}#plain,} || _files
}
_git_speculate () { _git-speculate && _ret=0 }
zstyle ':completion:*:*:git:*' user-commands speculate:'race coding agents on one task'
