function __git_speculate_complete
    set -l words (commandline -opc)
    set -l first (contains -i -- speculate $words; or echo 1)
    set words $words[$first..-1]
    for reply in (env COMP_WORDS="$words "(commandline -ct) COMP_CWORD=(count $words) \
            _GIT_SPECULATE_COMPLETE=bash_complete git-speculate 2>/dev/null)
        string replace -f plain, '' -- $reply; or __fish_complete_path (commandline -ct)
    end
end
complete -c git -n '__fish_seen_subcommand_from speculate' -f -a '(__git_speculate_complete)'
complete -c git-speculate -f -a '(__git_speculate_complete)'
