project_name_override: evalr-client
package_name_override: evalr_client
literal_enums: true
