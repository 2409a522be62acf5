function __launchpad_complete
    set -l program (commandline -opc)[1]
    set -l rows (commandline -pc | $program complete 2>/dev/null)
    set -l token (commandline -ct)
    switch "$rows[1]"
        case files
            # fish completes file names for an unknown command.
            complete -C "__launchpad_unknown $token"
        case folders
            complete -C "__launchpad_unknown $token" | string match -er '/(?:\t|$)'
        case none
            string join \n -- $rows[2..]
    end
end
complete -c launchpad -f -a '(__launchpad_complete)'
