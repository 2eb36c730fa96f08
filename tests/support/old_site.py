"""Starts a site whose nodes all run an earlier release."""


async def start_old_site(mesh, release):
    site = mesh.add_site("eu", nodes=3)
    for node in site.nodes:
        release.install(node)
    await mesh.start()
    return site
