# A node that was removed from its site must not run again, but a site that is scaled up again
# reuses the same volume. So the pod that saw the removal idles until it is deleted, and a later pod
# starts with an empty data folder.
cd /var/lib/meshmq

idle() {
    echo "$1" >&2
    trap 'exit 0' TERM INT
    sleep infinity &
    wait
    exit
}

is_fenced() {
    python 2>/dev/null -c '
import pathlib
from meshmq_consensus.disk import FileDisk
from meshmq_node.cluster import identity
raise SystemExit(not identity.read(FileDisk(pathlib.Path("data"))).fenced_by)'
}

if [ -e removed-in ] && [ "`cat removed-in`" != "$POD_UID" ]; then
    if [ -e data ]; then rm -rf removed-data && mv data removed-data || exit; fi
    rm removed-in
fi
if [ ! -e removed-in ]; then
    rm -f data/removed
    # The budget is half of the memory limit. The other half is for what the budget leaves out, such
    # as the index and socket buffers.
    if [ -n "$MEMORY_LIMIT_MB" ]; then
        budget=`expr "$MEMORY_LIMIT_MB" / 2`
        [ "$budget" -ge 128 ] || budget=128
        export MESHMQ_MEMORY_BUDGET="${budget}MB"
    fi
    meshmq serve &
    node=$! is_stopping=false
    trap 'is_stopping=true; kill -TERM $node' TERM INT
    wait $node
    status=$?
    if $is_stopping; then # The signal interrupted the first wait.
        wait $node
        status=$?
    fi
    # A container that kept failing would leave nowhere to run `meshmq standby salvage`.
    if [ $status != 0 ] && ! $is_stopping && is_fenced; then
        idle "This node is fenced. Its pod idles, so that you can salvage /var/lib/meshmq/data in it."
    fi
    [ -e data/removed ] || exit $status
    echo "$POD_UID" >removed-in
    if $is_stopping; then exit 0; fi
fi
idle "This node was removed from its site. To let it join again, delete its pod."
