# launchpad's own standby ended the attempt. The format is described in docs/diagnosis.md.

stale-standby:
  title: An import that the standby had preloaded was not valid for this attempt
  explanation: The script changed something that the library reads when it is imported, which the earlier attempt had not done. The next attempt imports everything itself.
  fix: None is needed. To avoid the extra restart, make that change in every attempt or pass --no-standby.
  restart: free
  signatures:
    - {text: 'launchpad: a preloaded import is invalid: ', weight: fatal}
