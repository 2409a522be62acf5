# shellcheck shell=bash
_launchpad() {
    local line=${COMP_LINE:0:COMP_POINT} paths word
    COMPREPLY=()
    {
        read -r paths
        while IFS=$'\t' read -r word _; do
            # bash splits words at =, so strip the option name from the candidate.
            [[ $COMP_WORDBREAKS == *=* ]] && word=${word#*=}
            COMPREPLY+=("$word")
        done
    } < <(printf '%s\n' "$line" | "${1/#\~\//$HOME/}" complete 2>/dev/null)
    case $paths in
        files) compopt -o default ;;
        folders) compopt -o dirnames ;;
    esac
}
complete -F _launchpad launchpad
